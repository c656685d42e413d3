"""Episodes of several turns, with tools and environments that follow TRL's contract."""
