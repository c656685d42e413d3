"""Devices and hosts: how arrays are sharded, and what the processes of a run exchange."""
