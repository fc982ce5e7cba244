"""The entry point of `python -m facetrail`."""

from facetrail.cli import main

if __name__ == "__main__":
    main()
