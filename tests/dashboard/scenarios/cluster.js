// The dashboard on one node of a cluster.

import assert from "node:assert/strict";
import { Broker, eventually, series } from "../broker.js";
import { Nats } from "../nats.js";
import { scenario } from "../scenario.js";

scenario(
  "a node shows the others and their clients, and says when it has lost NATS",
  {},
  async (tab, a, _proxy, context) => {
    const [b, nats] = [new Broker(), new Nats()];
    context.after(() => b.remove());
    context.after(() => nats.remove());
    await nats.start();
    // A folder with data founds a cluster at once.
    await b.start();
    await b.restart(nats.settings("b"));
    await eventually(() => b.request("broker/status"));
    await a.restart(`${nats.settings("a")}[sessions]\nmax_inflight = 70`, "empty");
    await eventually(() => a.request("broker/status"));
    await tab.visit("client", { id: "roamer", trace: "on" });
    await tab.see("Waiting for packets");

    // Its lines on b are numbered far above those on a, and none is dropped.
    await b.subscriber("roamer", "jobs", "--durable", "--qos", "1");
    await a.publish(series(10, () => ({ topic: "jobs", payload: "" })));
    await tab.see(/Address 127\.0\.0\.1:\d+ .* Sent to it 10 messages/, ".facts");
    for (const [at, node] of [a, b].entries()) {
      node.command("sub", "jobs", "-i", "roamer", "--durable");
      await eventually(async () => {
        const packets = await tab.texts("[aria-label=Trace] td[data-title=Packet]");
        assert.ok(packets.filter((packet) => packet === "SUBACK").length >= at + 2);
      });
    }
    assert.deepEqual(await tab.texts("[aria-label='Live trace'] header .badge"), []);
    await tab.see("takeover", "[aria-label='Recent events']");

    await b.subscriber("clean", "jobs");
    await tab.visit("clients", { search: "clean" });
    await tab.seeAll(
      "td.number",
      series(3, () => "not known here"),
    );
    await tab.press("clean");
    await tab.see("Dropped not known here", ".facts");
    await tab.seeAll("td[data-title=Pending]", ["not known here"]);

    b.signal("SIGSTOP");
    await tab.visit("client", { id: "stranger" });
    await tab.see("The node that has not answered may have some");
    b.signal("SIGCONT");

    await tab.visit("overview");
    await tab.see("Clean sessions on other nodes are not counted");
    await tab.see("files differ from the cluster's settings", ".notice");
    await tab.seeAll("td:is([data-title=Node], [data-title=State])", ["a (this node)", "up", "b", "up"]);
    b.signal("SIGTERM");
    await tab.see(/^b gone since/, "tr");
    nats.process.kill("SIGSTOP");
    await tab.see("Not current since", ".banner");
    nats.process.kill("SIGCONT");
    await tab.seeAll(".light, .banner", ["Connected"]);
  },
);
