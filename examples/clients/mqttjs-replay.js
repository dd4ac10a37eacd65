// Prints the last 50 readings, then new ones. Argument: URL

import mqtt from "mqtt";

const client = await mqtt.connectAsync(process.argv[2], { protocolVersion: 5 });
client.on("message", (topic, payload, { properties }) => {
  console.log(`${properties?.userProperties?.["replay-offset"]} ${topic} ${payload}`);
});
await client.subscribeAsync("$replay/last-50/sensor/+/temp", { qos: 1 });
