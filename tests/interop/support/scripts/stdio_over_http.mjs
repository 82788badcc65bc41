// Serves one stdio server's requests over HTTP: stdio_over_http.mjs PORT SCRIPT [ARGUMENT...]
import { spawn } from 'node:child_process';
import { createServer } from 'node:http';
import { createInterface } from 'node:readline';
import { json } from 'node:stream/consumers';

const [port, ...argv] = process.argv.slice(2);
const server = spawn(process.execPath, argv, { stdio: ['pipe', 'pipe', 'inherit'] });
const waiting = new Map();

createInterface({ input: server.stdout }).on('line', (line) => {
  waiting.get(JSON.parse(line).id)?.writeHead(200, { 'content-type': 'application/json' }).end(line);
});

createServer(async (request, response) => {
  const message = await json(request);
  console.log('received', JSON.stringify(message));
  if (message.id === undefined) response.writeHead(202).end();
  else waiting.set(message.id, response);
  server.stdin.write(`${JSON.stringify(message)}\n`);
}).listen(Number(port), '127.0.0.1');
