"""Resolve the user names that Slurm omits from its job records."""

import pwd
from collections.abc import Iterable
from functools import partial

from cachetools import TTLCache
from msgspec.structs import replace

from otelproc.runtime.threads import run_in_daemon_thread
from otelproc.slurm.model import JobRecord

_name_cache: TTLCache[int, str] = TTLCache(maxsize=10_000, ttl=600)


def _read_user_names(user_ids: Iterable[int]) -> dict[int, str]:
    names = {}
    for user_id in user_ids:
        try:
            names[user_id] = pwd.getpwuid(user_id).pw_name
        except KeyError, OverflowError:  # In a container, passwd may not have the uid.
            names[user_id] = str(user_id)
    return names


async def resolve_user_names(jobs: Iterable[JobRecord]) -> None:
    """Set the user name of each job that has an `unresolved_user_id`.

    `getpwuid` can block on LDAP, so uncached ids are resolved in a thread.
    """
    unresolved_jobs = [(job, job.unresolved_user_id) for job in jobs if job.unresolved_user_id is not None]
    user_ids = {user_id for _, user_id in unresolved_jobs}
    names = {user_id: name for user_id in user_ids if (name := _name_cache.get(user_id)) is not None}
    if uncached_ids := user_ids - names.keys():
        new_names = await run_in_daemon_thread(partial(_read_user_names, uncached_ids))
        _name_cache.update(new_names)
        names |= new_names
    for job, user_id in unresolved_jobs:
        job.run = replace(job.run, attributes=job.run.attributes._replace(username=names[user_id]))
        job.unresolved_user_id = None
