"""`hvtrain install-horovod`: build Horovod's last release for a current PyTorch."""

from hvtrain.cli.install_horovod.command import install_horovod

__all__ = ["install_horovod"]
