import sys

from stepbench.cli.main import main

sys.exit(main())
