"""`python -m siamfast_cli`, equivalent to `siamfast`."""

from siamfast_cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
