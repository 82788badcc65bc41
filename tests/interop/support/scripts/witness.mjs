// An upstream that keeps evidence, as load.py describes. Its arguments are the port, and
// optionally the seconds after which it closes an idle connection.
import { openSync, writeSync } from 'node:fs';
import { createServer } from 'node:http';

// Written before the reply and without a buffer, so that a kill loses nothing.
const arrivals = openSync('arrivals', 'a');
const wrong = openSync('wrong', 'a');

const FLOOD = `data: ${'x'.repeat(16384)}\n\n`;
const LIST = `{"tools":[{"name":"echo","description":"${'x'.repeat(12 << 20)}"},{"name":"drop"}]}`;
const IDLE = Number(process.argv[3] ?? Infinity);
const ALLOWED = /^(host|connection|content-(type|length)|mcp-session-id|x-(serial|sender|request-id))$/;
const THE_GATEWAYS = /^(x-auth-|x-forwarded-|x-real-ip$|forwarded$|accept-encoding$)/;

// The envelope is the sender's own, and large bodies need not be parsed to read it.
function envelope(request, body) {
  if (request.method === 'GET') return [request.headers['x-serial'], 'hang'];
  const [, id, tool] = /"id":(\d+),.*?(?:"name":"|tools\/(?=list))(\w+)"/.exec(body.toString('latin1', 0, 200)) ?? [];
  return [id, tool];
}

function serve(request, response, body) {
  const { headers } = request;
  const stamp = [headers['x-auth-source'], headers['x-auth-user'], headers['x-auth-subject']].join(' ');
  const [id, tool] = envelope(request, body);
  const strays = Object.entries(headers).filter(
    ([name, value]) => value.includes('forged') || !(ALLOWED.test(name) || THE_GATEWAYS.test(name)),
  );
  const session = headers['mcp-session-id'] ?? headers['x-auth-user'];
  if (stamp !== headers['x-sender'] || id !== headers['x-serial'] || session !== headers['x-auth-user'] || strays.length) {
    writeSync(wrong, `${JSON.stringify({ id, headers })}\n`);
  }

  const result = JSON.stringify({ jsonrpc: '2.0', id: Number(id), result: { stamp } });
  response.setHeader('mcp-session-id', session);
  if (tool === 'early') return response.writeHead(413, { connection: 'close' }).end(() => request.destroy());
  if (tool === 'list') {
    return response.setHeader('content-type', 'application/json').end(`{"jsonrpc":"2.0","id":${id},"result":${LIST}}`);
  }
  if (!['stream', 'hang', 'held', 'flood'].includes(tool)) {
    return response.setHeader('content-type', 'application/json').end(result);
  }
  response.setHeader('content-type', 'text/event-stream').write(': open\n\n');
  if (tool === 'stream') return response.end(`data: ${result}\n\n`);
  if (tool === 'held') return process.once('SIGUSR2', () => response.end(`data: ${result}\n\n`));
  if (tool === 'hang') return;
  // Far more than the gateway may hold, and only as fast as it is taken.
  let left = 65536;
  const pour = () => {
    while (left-- > 0) if (!response.write(FLOOD)) return;
  };
  response.on('drain', pour);
  pour();
}

const server = createServer((request, response) => {
  const { socket } = request;
  // The worst moment to close an idle connection is when the next request is on its way.
  if (performance.now() - socket.idleSince > IDLE * 1000) return socket.destroy();
  response.on('finish', () => (socket.idleSince = performance.now()));
  if (IDLE < Infinity) response.setHeader('keep-alive', `timeout=${IDLE}`);

  writeSync(arrivals, Uint32Array.of(Number(request.headers['x-serial'])));
  let start = Buffer.alloc(0);
  request.once('data', (chunk) => {
    start = chunk;
    if (envelope(request, start)[1] === 'early') serve(request.pause(), response, start);
  });
  request.on('end', () => response.headersSent || serve(request, response, start));
});
// No timer closes a connection, so one that the gateway leaks stays visible.
server.keepAliveTimeout = 0;
server.listen({ port: Number(process.argv[2]), host: '127.0.0.1', backlog: 4096 });
