"""Runs `otelproc enforce` against a `ProcessorHarness`, with simulated time and a simulated controller."""

import asyncio

import msgspec

from otelproc.extensions.job_history import JobHistoryExtension
from otelproc.policies import controller
from otelproc.policies.config import Policy
from otelproc.policies.enforcer import Enforcer
from otelproc.policies.service_client import ServiceClient
from otelproc.slurm.model import JobSourceError
from support.harness import BASE_TIME
from support.scenario import JobScenario, list_visible_jobs, make_readings

SAMPLE_INTERVAL_SECONDS = 30
IDLE_RULE = {"type": "idle", "warn_after": "5m", "grace_period": "5m"}


class PolicyScenario(JobScenario):
    def __init__(self, harness, smtp_server, monkeypatch, *runs):
        super().__init__(harness, *runs)
        self.time_seconds = BASE_TIME
        self.smtp_server = smtp_server
        self.policy = {"rules": {"idle": IDLE_RULE}, "mail": {"smtp": smtp_server.settings}}
        self.squeue_overrides = {}
        """The columns that differ from the service's record, by raw job ID."""
        self.protected_job_ids = set()
        self.cancelled_job_ids = []
        self.before_command = lambda name, body: None
        self.errors = []
        monkeypatch.setattr(controller, "fetch_jobs", self._fetch_jobs)
        monkeypatch.setattr(controller, "cancel_job", self._cancel_job)

    def advance_time(self, duration_seconds, utilizations=(0, 0, 0, 0)):
        """`utilizations` has a percentage for each GPU of node n1, or None for a GPU without readings."""
        for _ in range(duration_seconds // SAMPLE_INTERVAL_SECONDS):
            self.time_seconds += SAMPLE_INTERVAL_SECONDS
            joules = 60 * (self.time_seconds - BASE_TIME)
            readings = [
                reading
                for gpu, utilization in enumerate(utilizations)
                if utilization is not None
                for reading in make_readings(self.time_seconds, gpu, util=utilization, joules=joules)
            ]
            self.run_step(self.time_seconds, readings)
        return self

    def _fetch_jobs(self, job_id=""):
        jobs = {}
        for record in list_visible_jobs(self.runs, self.time_seconds):
            task_id = record["array_task_id"]
            key = str(record.get("het_job_id") or record["job_id"])
            if task_id is not None:
                key = f"{record['array_job_id']}_{task_id}"
            values = (record["job_id"], "", "", "", record["job_state"], record["start_time"])
            values += tuple(
                map(record.get, ("restart_cnt", "cluster", "user_name", "account", "qos", "partition"))
            )
            job = controller.ControllerJob(*map(str, values), "")
            if record["job_state"] == "RUNNING" and key not in self.cancelled_job_ids:
                jobs.setdefault(key, []).append(
                    job._replace(**self.squeue_overrides.get(record["job_id"], {}))
                )
        return jobs

    def _cancel_job(self, job_id):
        if job_id in self.protected_job_ids:
            raise JobSourceError("Access/permission denied")
        self.cancelled_job_ids.append(job_id)

    def send_command(self, name, parameters, body=b""):
        """The interface of CommandClient."""
        self.before_command(name, body)
        extensions = self.harness._registry.list_extensions()
        (history,) = (extension for extension in extensions if isinstance(extension, JobHistoryExtension))

        async def run_with_checkpoints():
            task = asyncio.ensure_future(history.get_command_handlers()[name](parameters, body))
            while not task.done():
                await asyncio.sleep(0.002)
                await self.harness.resources.checkpoint_store.commit_checkpoint([])
            return task.result()

        facts = {column.key: value for column, value in self.harness.run(run_with_checkpoints()).facts}
        return msgspec.json.decode(msgspec.json.encode(facts))

    def enforce_policy(self, is_dry_run=False):
        """Return the job, the action and the result of each row."""
        service = ServiceClient(self)
        enforcer = Enforcer(Policy.model_validate(self.policy), service, is_dry_run=is_dry_run)
        if is_dry_run:
            enforcer.enforce_policy()
        else:
            with service.hold_lease():
                enforcer.enforce_policy()
        self.errors = enforcer.errors
        self.rows = enforcer.build_report().rows
        return [(row["job"], row["action"], row["result"]) for row in self.rows]

    def list_recorded_actions(self, job_id):
        report = self.harness.get_report("job", job=job_id)
        return [(row["action"], row["result"]) for row in report.get("actions", ())]
