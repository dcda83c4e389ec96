"""Two hosts, made of network namespaces that a virtual cable joins."""

import json
import os
import subprocess

from jobs import Background


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Hosts:
    def __init__(self, stack):
        self.stack = stack
        self.names = [f"zerotrain-{os.getpid()}-{index}" for index in range(2)]
        for name in self.names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        first, second = self.names
        ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "cable", "netns", second)
        for index, name in enumerate(self.names):
            ip("-n", name, "address", "add", f"10.99.0.{index + 1}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")

    def start(self, index, output, **flags):
        flags = {"nnodes": 2, "node_rank": index, "master_addr": "10.99.0.1"} | flags
        prefix = ["ip", "netns", "exec", self.names[index]]
        return self.stack.enter_context(Background(output, prefix=prefix, **flags))

    def bytes_on_the_cable(self):
        shown = subprocess.check_output(
            ["ip", "-n", self.names[0], "-j", "-s", "link", "show", "cable"]
        )
        counts = json.loads(shown)[0]["stats64"]
        return counts["rx"]["bytes"] + counts["tx"]["bytes"]

    def running(self, output, **flags):
        jobs = [self.start(index, output, **flags) for index in range(2)]
        jobs[0].wait_for_step(4)
        return jobs, [rank for job in jobs for rank in job.ranks()]
