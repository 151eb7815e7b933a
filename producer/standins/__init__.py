"""What takes the place of `wandb` and `SummaryWriter`. docs/moving.md says what they do.

`wandb.py` and `writer.py` have the originals' calls. Both hand points to a `channel.py`, which gets
its run's name from `naming.py` and its server from `destination.py`.
"""
