"""Running a server: background tasks, metrics, backups and upgrades."""
