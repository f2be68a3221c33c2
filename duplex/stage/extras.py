"""Every message about a missing extra gives the command that the docs show."""


def install_advice(extra: str) -> str:
    return f"run `pip install -e '.[{extra}]'` in the checkout"
