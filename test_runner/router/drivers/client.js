// node-postgres as a client. test_drivers.py describes what it does.
"use strict";
const { Client } = require("pg");

async function main() {
  let session;
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    if (line === "connect") {
      session = new Client({ connectionString: process.argv[2] });
      // A session that the server ends while it is idle fails its next query too.
      session.on("error", () => {});
      await session.connect();
    }
    const text = "insert into seen values ($1) returning current_setting('port') as port";
    const { rows } = await session.query({ name: "insert", text, values: ["node-postgres"] });
    console.log(rows[0].port);
  }
  process.exit();
}

main();
