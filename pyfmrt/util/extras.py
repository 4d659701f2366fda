"""What to say when an extra is not installed."""


def missing(extra: str, user: str) -> str:
    return f'{user} needs an extra. In a clone of pyfmrt, run: pip install ".[{extra}]"'
