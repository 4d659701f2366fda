import sys

from pyfmrt.cli import main

sys.exit(main())
