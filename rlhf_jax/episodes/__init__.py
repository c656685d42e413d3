"""Multi-turn episodes, with tools and environments that follow TRL's interface."""
