"""The entry point of `python -m kgc_ray`."""

from kgc_ray.cli.main import main

if __name__ == "__main__":
    main()
