"""Train a model. `python train.py --help` lists the settings."""

from dpm_torch.cli.train import main

if __name__ == "__main__":
    main()
