"""`python -m jaxinf`, the same as the `jaxinf` command."""

from jaxinf.cli import main

if __name__ == "__main__":
    main()
