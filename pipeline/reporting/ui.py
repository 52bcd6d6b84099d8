"""`python -m pipeline.reporting.ui`: MLflow's UI on loopback, with its telemetry off."""

import argparse
import os
import socket
import sys

from pipeline.errors import UsageError
from pipeline.reporting.mlflow.moving import every
from pipeline.reporting.mlflow.store import NO_TELEMETRY, Store, runs_path, without_password

HOST = "127.0.0.1"
# These features would start several more processes and fetch a catalogue from the internet.
NO_GENERATIVE_AI = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def serve(store: Store, port: int) -> None:
    if store.uri.startswith(("http://", "https://")):
        print(f"The runs are on the tracking server: {without_password(store.uri)}")
        return
    _require_free(port)
    print(f"MLflow runs: http://{HOST}:{port}{_latest_runs(store)}", flush=True)
    print("The server takes a few seconds to start. Stop it with Ctrl-C.", flush=True)
    command = [sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", store.uri]
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    if store.artifact_root:
        command += ["--default-artifact-root", store.artifact_root, "--no-serve-artifacts"]
    quiet = NO_TELEMETRY | NO_GENERATIVE_AI
    os.execve(sys.executable, command, os.environ | quiet)


def _require_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on port {port}: {error}. Give --port another.") from error


def _latest_runs(store: Store) -> str:
    """The link to the experiment of the latest run."""
    try:
        client = store.connect()  # before the server does, which would migrate any store
        experiments = [each.experiment_id for each in every(client.search_experiments)]
        latest = client.search_runs(experiments, max_results=1)
        found = client.get_experiment(latest[0].info.experiment_id if latest else "0")
    except Exception as error:  # MLflow passes on the errors of every driver beneath it
        raise UsageError(without_password(f"Cannot open {store.uri}: {error}")) from error
    return runs_path(found.experiment_id, found.tags)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m pipeline.reporting.ui", description="Open MLflow's UI on 127.0.0.1."
    )
    parser.add_argument("--port", type=int, default=5000, help="default: %(default)s")
    parser.add_argument("--uri", help="default: MLFLOW_TRACKING_URI, else outputs/mlflow.db")
    arguments = parser.parse_args()
    try:
        serve(Store.at(arguments.uri), arguments.port)
    except UsageError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
