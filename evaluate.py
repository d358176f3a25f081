"""Score a model. `python evaluate.py --help` lists the settings."""

from dpm_torch.cli.evaluate import main

if __name__ == "__main__":
    main()
