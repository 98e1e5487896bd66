import sys

if any("cuda" in argument for argument in sys.orig_argv[1:]):
    import emulator

    emulator.install()
