"""`python -m vpet_cli`, for a checkout that is not installed."""

from vpet_cli.main import main

if __name__ == "__main__":
    main(prog_name="vpet-fast")
