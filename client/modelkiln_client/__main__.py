import sys

from modelkiln_client.cli import main

sys.exit(main())
