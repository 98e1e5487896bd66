"""`python -m zch`, and so `torchrun -m zch train`."""

from zch.cli.main import main

main(prog_name="zch")
