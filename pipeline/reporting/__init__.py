"""Results as people and other tools read them: tables, the page, MLflow and comparisons."""

import sys

from pipeline.reporting.old_names import OldNames

sys.meta_path.append(OldNames())
