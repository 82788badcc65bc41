// A streaming proxy that adds a bearer token, which the conformance suite cannot send, and changes
// nothing else: Host, Origin and repeated headers pass as they came. Requests of revision 2026-07-28
// get MODERN_TOKEN.
import http from 'node:http';
import { pipeline } from 'node:stream';

const { PORT, TARGET_PORT, TOKEN, MODERN_TOKEN } = process.env;

http
  .createServer((request, response) => {
    const token = request.headers['mcp-protocol-version'] === '2026-07-28' ? MODERN_TOKEN : TOKEN;
    const forwarded = http.request({
      host: '127.0.0.1',
      port: TARGET_PORT,
      method: request.method,
      path: request.url,
      headers: [...request.rawHeaders, 'Authorization', `Bearer ${token}`],
      agent: false,
    });
    forwarded.on('response', (reply) => {
      const reason = reply.headers['x-seatgate-reason'];
      if (reason) console.log(`${request.method} refused: ${reply.statusCode} ${reason}`);
      response.writeHead(reply.statusCode, reply.rawHeaders).flushHeaders();
      pipeline(reply, response, () => {});
    });
    forwarded.on('error', () => response.destroy());
    response.on('close', () => forwarded.destroy());
    request.pipe(forwarded);
  })
  .listen(PORT, '127.0.0.1');
