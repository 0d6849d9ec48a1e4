"""One trial: clients talk to three nodes while faults strike, and each conversation is then checked."""

import itertools
import json
import random
import threading
import time
from collections import Counter
from contextlib import ExitStack

import httpx

from tests.chaos import probes, promises
from tests.chaos.clients import Conversation
from tests.chaos.faults import Faults
from tests.chaos.history import RECOVERY_SECONDS
from tests.chaos.store_faults import StoreFaults
from tests.support.api import pool
from tests.support.cluster import Cluster
from tests.support.loop_disk import LoopDisk
from tests.support.mcp_server import HttpServer
from tests.support.scenes import conversation
from tests.support.servers import start_model

DISK_BYTES = 1 << 30
UPLOADERS = 2


def run_trial(directory, runs, fault_count, store_fault_count, seed, clients, mongodb_uri=None, s3=None):
    """Returns the figures and the violations."""
    journal, conversations, numbers = directory / "outside-effects", [], itertools.count()
    journal.touch()
    with ExitStack() as stack:
        model = start_model(directory)
        stack.callback(model.kill)
        crm = stack.enter_context(HttpServer(MCP_JOURNAL=str(journal)))
        settings = {"agents": {"worker": {"mcp-servers": {"crm": {"url": crm.url}}}}}
        disk = stack.enter_context(LoopDisk(directory / "disk", DISK_BYTES))
        cluster = stack.enter_context(Cluster(directory, model, mongodb_uri, s3, settings))
        of_store = StoreFaults(cluster, disk).choose(random.Random(f"{seed}/store"), store_fault_count)
        faults, began = Faults(cluster, random.Random(seed), fault_count, of_store), time.monotonic()
        history, over = faults.history, threading.Event()
        uploaders = [
            probes.Uploader(faults, f"files-{n}", random.Random(f"{seed}/files-{n}"))
            for n in range(UPLOADERS)
        ]

        def progress():
            gave_up = any(each.stuck for each in conversations)
            return 1 if gave_up else sum(len(each.prompts) for each in conversations) / runs

        def client():
            while not over.is_set() and (progress() < 1 or not faults.over()):
                number = next(numbers)
                conversations.append(talk := Conversation(faults, number, random.Random(f"{seed}/{number}")))
                talk.hold()

        stack.callback(faults.stop)
        stack.callback(over.set)
        uploading = [pool.submit(uploader.work, over) for uploader in uploaders]
        probing = [pool.submit(probes.probe_liveness, faults, node, over) for node in range(3)]
        striking = faults.strike(progress)
        for each in [pool.submit(client) for _ in range(clients)] + striking:
            each.result()
        over.set()
        for each in uploading:
            each.result()
        liveness = [probe for each in probing for probe in each.result()]
        figures = Counter(f"faults: {fault.kind}" for fault in history)
        figures["seconds"], figures["liveness probes"] = round(time.monotonic() - began), len(liveness)
        (directory / "faults.json").write_text(json.dumps([vars(fault) for fault in history], indent=1))

        for node in range(3):
            faults.revive(node)
        time.sleep(RECOVERY_SECONDS)  # by then the usage API is current too
        violations = [
            *promises.no_node_dies(faults.exits),
            *promises.liveness_answers(liveness, history),
            *promises.new_work_succeeds(map(probes.try_new_work, faults.nodes)),
        ]
        for uploader in uploaders:
            answers = [upload.answer for upload in uploader.uploads]
            figures.update(
                f"uploads: {each.status or 'no answer'} {each.code or ''}".strip() for each in answers
            )
            violations += (f"an upload: {each}" for each in promises.refusals_have_a_cause(answers, history))
            violations += promises.uploads_are_kept(uploader.uploads, uploader.read_store())
        outside = Counter(journal.read_text().splitlines())
        for talk in conversations:
            try:
                stored, served = talk.read_store(), _served(model, talk.id)
            except httpx.HTTPStatusError as error:
                violations.append(f"{talk.id}: {talk.stuck or ''} it cannot be read: {error.response.text}")
                continue
            figures += promises.figures(talk, stored)
            if found := list(promises.violations(talk, stored, served, outside, history)):
                violations += [f"{talk.id}: {violation}" for violation in found]
                accepted = [vars(each) for each in talk.accepted]
                seen = {"accepted": accepted, "watched": talk.watched, "served": served}
                (directory / f"{talk.id}.json").write_text(json.dumps(seen | vars(stored), indent=1))
        violations += cluster.tracebacks() + httpx.get(f"{model.url}/_rejected", trust_env=False).json()
    return figures, violations


def _served(model, tag):
    requests = httpx.get(f"{model.url}/_requests", params={"tag": tag}, trust_env=False, timeout=60).json()
    return [
        {
            "texts": [text for role, text in conversation(each["body"]) if role == "user"],
            "usage": each["usage"],
        }
        for each in requests
    ]
