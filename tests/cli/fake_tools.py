"""Shell scripts that stand in for compilers, MPI and package managers."""

import shutil


def write_tool(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{shutil.which('bash', path='/bin:/usr/bin')}\n{body}\n")
    path.chmod(0o755)
    return path
