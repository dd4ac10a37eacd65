// Adds 1 to a key, and prints the reply. Argument: URL

import mqtt from "mqtt";

const client = await mqtt.connectAsync(process.argv[2], { protocolVersion: 5 });
const responseTopic = `reply/${client.options.clientId}`;
await client.subscribeAsync(responseTopic, { qos: 1 });

/** @type {Promise<Buffer>} */
const reply = new Promise((resolve) => client.once("message", (_topic, payload) => resolve(payload)));
const request = JSON.stringify({ key: "visits", by: 1 });
await client.publishAsync("$request/kv/add", request, { qos: 1, properties: { responseTopic } });
console.log(`${await reply}`);
await client.endAsync();
