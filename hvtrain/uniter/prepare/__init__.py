"""Build UNITER's databases from annotation files and folders of region features."""
