"""Snapshots of directories, to assert which files a command has changed."""


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}
