"""The compile cache: `store` keeps entries on disk, and `keys` names them by content."""
