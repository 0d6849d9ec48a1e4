"""One trial: clients talk to three nodes while faults strike, and each conversation is then checked."""

import itertools
import json
import random
import time
from collections import Counter
from contextlib import ExitStack

import httpx

from tests.chaos import promises
from tests.chaos.clients import Conversation
from tests.chaos.faults import Faults
from tests.support.api import pool
from tests.support.cluster import Cluster
from tests.support.mcp_server import HttpServer
from tests.support.scenes import conversation
from tests.support.servers import start_model

USAGE_LAG_SECONDS = 2  # the usage API is current within this time


def run_trial(directory, runs, fault_count, seed, clients, mongodb_uri=None, s3=None):
    """Returns the figures and the violations."""
    journal, conversations, numbers = directory / "outside-effects", [], itertools.count()
    journal.touch()
    with ExitStack() as stack:
        model = start_model(directory)
        stack.callback(model.kill)
        crm = stack.enter_context(HttpServer(MCP_JOURNAL=str(journal)))
        settings = {"agents": {"worker": {"mcp-servers": {"crm": {"url": crm.url}}}}}
        cluster = stack.enter_context(Cluster(directory, model, mongodb_uri, s3, settings))
        faults, began = Faults(cluster, random.Random(seed), fault_count), time.monotonic()

        def progress():
            gave_up = any(each.stuck for each in conversations)
            return 1 if gave_up else sum(len(each.prompts) for each in conversations) / runs

        def client():
            while progress() < 1 or not faults.over():
                number = next(numbers)
                conversations.append(talk := Conversation(faults, number, random.Random(f"{seed}/{number}")))
                talk.hold()

        stack.callback(faults.stop)
        striking = faults.strike(progress)
        for each in [pool.submit(client) for _ in range(clients)] + striking:
            each.result()
        figures = Counter(f"faults: {kind}" for _, _, kind in faults.history)
        figures["seconds"] = round(time.monotonic() - began)
        outside = Counter(journal.read_text().splitlines())
        violations = cluster.tracebacks() + httpx.get(f"{model.url}/_rejected", trust_env=False).json()
        time.sleep(USAGE_LAG_SECONDS)
        for talk in conversations:
            stored, served = talk.read_store(), _served(model, talk.id)
            figures += promises.figures(talk, stored)
            if found := list(promises.violations(talk, stored, served, outside, faults)):
                violations += [f"{talk.id}: {violation}" for violation in found]
                accepted = [vars(each) for each in talk.accepted]
                seen = {"accepted": accepted, "watched": talk.watched, "served": served}
                (directory / f"{talk.id}.json").write_text(json.dumps(seen | vars(stored), indent=1))
        (directory / "faults.json").write_text(json.dumps(faults.history))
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
