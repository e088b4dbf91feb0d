"""Parsing a reply in chunks, or with the records of a previous reply, gives the result of a plain parse."""

import json
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from otelproc.slurm import json_chunks, json_parser
from otelproc.slurm.json_chunks import run_steps
from otelproc.slurm.model import JobSourceError
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME

RECORDINGS_DIRECTORY = Path(__file__).parents[1] / "data/slurm"
JOBS = [make_job(job_id, BASE_TIME, cluster="east") for job_id in range(1, 5)]
FIRST_KEY = next(iter(JOBS[0]))
META = {"slurm": {"cluster": "east"}}


def encode_reply(**members):
    return json.dumps(members).encode()


@pytest.mark.parametrize("release", ["22.05.8", "24.11.5"])
@pytest.mark.parametrize("key", ["jobs", "nodes"])
def test_recorded_list_is_parsed_in_one_step_for_each_record(monkeypatch, release, key):
    body = (RECORDINGS_DIRECTORY / release / f"rest-{key}.json").read_bytes()
    parse = json_parser.JobListParser().parse_in_steps if key == "jobs" else json_parser.parse_nodes_in_steps
    expected = run_steps(parse(body))
    monkeypatch.setattr(json_chunks, "_CHUNK_BYTES", 0)
    assert run_steps(parse(body)) == expected
    assert len(list(parse(body))) == len(json.loads(body)[key]) - 1


UNUSUAL_REPLIES = {
    "nested objects have the first key of a job": encode_reply(
        jobs=[*JOBS, JOBS[0] | {"steps": JOBS}, *JOBS]
    ),
    "a later list has job records": encode_reply(jobs=JOBS, warnings=JOBS[:3]),
    "an earlier nested list is named jobs": encode_reply(other={"jobs": JOBS[:3]}, jobs=JOBS),
    "a name contains a separator": encode_reply(
        jobs=[job | {"name": f'}},{{"{FIRST_KEY}":'} for job in JOBS]
    ),
    "a name is invalid UTF-8": encode_reply(jobs=[job | {"name": "@"} for job in JOBS]).replace(
        b"@", b"\xff"
    ),
    "a record is invalid": encode_reply(jobs=[JOBS[0] | {"job_state": "NEW"}, *JOBS]),
    "the cluster name follows another cluster's job": encode_reply(
        jobs=[JOBS[0] | {"cluster": "west"}, *JOBS], meta=META
    ),
}


@pytest.mark.parametrize("body", UNUSUAL_REPLIES.values(), ids=list(UNUSUAL_REPLIES))
def test_chunk_size_does_not_change_the_job_list(monkeypatch, body):
    expected = json_parser.parse_jobs(body)
    for chunk_bytes in range(0, len(body), 97):
        monkeypatch.setattr(json_chunks, "_CHUNK_BYTES", chunk_bytes)
        assert json_parser.parse_jobs(body) == expected


@pytest.mark.parametrize(
    "body",
    [encode_reply(jobs=JOBS, errors=["failed"]), encode_reply(jobs=JOBS)[:-20]],
    ids=["an error follows the list", "the reply is truncated"],
)
def test_failure_after_valid_chunks_raises(monkeypatch, body):
    monkeypatch.setattr(json_chunks, "_CHUNK_BYTES", 0)
    with pytest.raises(JobSourceError):
        json_parser.parse_jobs(body)


def test_only_unchanged_records_are_reused():
    parser = json_parser.JobListParser()
    first_jobs = run_steps(parser.parse_in_steps(encode_reply(jobs=JOBS))).jobs
    body = encode_reply(jobs=[JOBS[0], make_ended_job(JOBS[1], BASE_TIME + 5)])
    second_jobs = run_steps(parser.parse_in_steps(body)).jobs
    assert second_jobs == json_parser.parse_jobs(body).jobs
    assert second_jobs[0] is first_jobs[0]


def test_reused_record_with_a_configured_cluster_name_remains_local():
    parser = json_parser.JobListParser()
    body = encode_reply(jobs=JOBS, meta=META)
    for job in run_steps(parser.parse_in_steps(body)).jobs:
        job.run = replace(job.run, cluster="configured")
    assert len(run_steps(parser.parse_in_steps(body)).jobs) == len(JOBS)


@pytest.mark.parametrize("seed", range(5))
def test_list_that_is_parsed_while_it_arrives_equals_the_whole_list(seed, monkeypatch):
    monkeypatch.setattr(json_chunks, "_CHUNK_BYTES", 1000)
    rng = random.Random(seed)
    records = [
        make_job(job_id, BASE_TIME, name=rng.choice(["a", '},{"job_id":1'])) for job_id in range(1, 200)
    ]
    body = json.dumps({"jobs": records, "errors": []}, indent=rng.choice([None, 2])).encode()
    parser = json_parser.JobListParser()
    parser.create_buffer().write(body[: len(body) // 2])  # A failed request leaves nothing behind.
    buffer = parser.create_buffer()
    offset = 0
    while offset < len(body):
        offset += buffer.write(body[offset : offset + rng.randint(1, 1500)])
        assert buffer.tell() < 6000
    jobs = run_steps(parser.parse_in_steps(buffer.getvalue())).jobs
    assert [(job.run.job_id, job.run.attributes.job_name) for job in jobs] == [
        (record["job_id"], record["name"]) for record in records
    ]
