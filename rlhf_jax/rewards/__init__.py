"""Rewards: functions with TRL's calling convention, their weighted sum, and what is done to scores."""
