"""A mock of a self-hosted W&B server on loopback, with as much of the API as the real client needs."""

import base64
import gzip
import json
import re
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "local-" + "a" * 40


class MockWandbServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # These four are keyed by run id.
        self.runs = defaultdict(dict)
        self.history = defaultdict(list)
        self.summaries = {}
        self.exit_codes = {}
        self.files = {}  # The content of each upload, by its URL path.
        self.accepts_uploads = threading.Event()
        self.accepts_uploads.set()
        self.rejects_runs = False
        self.deleted_ids = set()
        self.deleted_status = 409  # The HTTP status with which a deleted id is rejected.
        self.sweep_yaml = ""
        self.pending_trials = {}  # The settings of each, by run id.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.accepts_uploads.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):  # A client may time out and disconnect.
            super().handle_error(*arguments)

    def get_training_steps(self, run_id):
        return [row["_step"] for row in self.history[run_id] if "train/loss" in row]

    def answer_graphql(self, operation, variables):
        """Return the response's data, or None to deny permission."""
        if operation == "UpsertBucket":
            if self.rejects_runs:
                return None
            name = variables["name"] or variables["id"]
            run = self.runs[name]
            run |= {key: value for key, value in variables.items() if value is not None}
            project = {"id": "p", "name": run["project"], "entity": {"id": "e", "name": "team"}}
            bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.history[name])}}}
        if operation == "RunResumeStatus":
            name = variables["name"]
            tail = json.dumps([json.dumps(row) for row in self.history[name][-1:]])
            counts = {"logLineCount": 0, "eventsLineCount": 0, "historyLineCount": len(self.history[name])}
            tails = {"historyTail": tail, "eventsTail": "[]", "summaryMetrics": "{}", "config": "{}"}
            bucket = {"id": name, "name": name, "wandbConfig": '{"t": {}}', **counts, **tails}
            return {"model": {"id": "p", "name": variables["project"], "bucket": bucket if name in self.runs else None}}
        if operation == "CreateRunFiles":
            files = [
                {"name": name, "uploadUrl": f"{self.url}/{variables['run']}/{name}"} for name in variables["files"]
            ]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if operation == "ArtifactType":
            return {"project": {"artifact": None}}
        if operation == "CreateArtifact":
            name = variables["input"]["artifactCollectionName"]
            return {"createArtifact": {"artifact": {"id": name, "state": "PENDING", "artifactSequence": {}}}}
        if operation == "CreateArtifactManifest":
            file = {"id": "m", "uploadUrl": f"{self.url}/{variables['artifactID']}/manifest", "uploadHeaders": []}
            return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}
        if operation == "CreateArtifactFiles":
            urls = (f"{self.url}/{file['artifactID']}/{file['name']}" for file in variables["input"]["artifactFiles"])
            edges = [{"node": {"uploadUrl": url, "uploadHeaders": [], "artifact": {"id": "a"}}} for url in urls]
            return {"createArtifactFiles": {"files": {"edges": edges}}}
        if operation == "CommitArtifact":
            return {"commitArtifact": {"artifact": {"id": variables["artifactID"], "digest": "d"}}}
        if operation == "SweepWithRuns":
            return {
                "project": {"sweep": {"name": variables["sweep"], "config": self.sweep_yaml, "runs": {"edges": []}}}
            }
        if operation == "CreateAgent":
            return {"createAgent": {"agent": {"id": "agent"}}}
        if operation == "Heartbeat":
            commands = []
            if self.pending_trials and not json.loads(variables["runState"]):
                run_id, settings = self.pending_trials.popitem()
                arguments = {name: {"value": value} for name, value in settings.items()}
                commands.append({"type": "run", "run_id": run_id, "program": "", "args": arguments})
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        viewer = {"id": "u", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def receive_file_stream(self, run_id, request):
        files = request.get("files") or {}
        self.history[run_id] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            self.summaries[run_id] = json.loads(line)
        if request.get("complete"):
            self.exit_codes[run_id] = request.get("exitcode")


class RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def read_body(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(content) if self.headers.get("Content-Encoding") == "gzip" else content

    def send_json(self, status, content):
        text = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def do_PUT(self):
        self.server.accepts_uploads.wait()
        self.server.files[self.path.removeprefix("/")] = self.read_body()
        self.send_json(200, {})

    def do_POST(self):
        server = self.server
        body = self.read_body()
        if self.headers.get("Authorization") != "Basic " + base64.b64encode(f"api:{API_KEY}".encode()).decode():
            return self.send_json(401, {"errors": [{"message": "user is not logged in"}]})
        if self.path.endswith("/file_stream"):
            server.accepts_uploads.wait()
            server.receive_file_stream(self.path.split("/")[-2], json.loads(body))
            return self.send_json(200, {"exitcode": None, "limits": {}})
        if self.path != "/graphql":
            return self.send_json(404, {})
        request = json.loads(body)
        operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
        if operation == "UpsertBucket" and request["variables"]["name"] in server.deleted_ids:
            message = f"run {request['variables']['name']} was previously created and deleted; try a new run id"
            return self.send_json(server.deleted_status, {"errors": [{"message": message}]})
        data = server.answer_graphql(operation, request.get("variables"))
        if data is None:
            return self.send_json(403, {"errors": [{"message": "permission denied"}]})
        return self.send_json(200, {"data": data})
