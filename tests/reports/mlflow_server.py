"""MLflow's tracking server and UI in one forked process.

`mlflow server` would start two new interpreters, each of which takes many seconds to import MLflow.
"""

from contextlib import contextmanager

from tests.processes import find_free_port, get_forked_python_command, run_server

SERVER_SCRIPT = """
import os, sys
import uvicorn
from mlflow.server import constants

os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = "sqlite:///" + os.path.abspath("mlflow.db")
os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = "mlflow-artifacts:/"
os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = os.path.abspath("mlartifacts")
os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
uvicorn.run("mlflow.server.fastapi_app:app", host="127.0.0.1", port=int(sys.argv[1]))
"""


@contextmanager
def run_mlflow_server(directory):
    """Serve the `mlflow.db` in `directory` during the block, and yield the server's URL."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*get_forked_python_command(), "-c", SERVER_SCRIPT, str(port)]
    with run_server(command, f"{url}/health", cwd=directory):
        yield url
