"""The entry script for SageMaker's script mode, in which the toolkit starts mpirun."""

import sys

from hvdtrain.cli import main

if __name__ == "__main__":
    sys.exit(main())
