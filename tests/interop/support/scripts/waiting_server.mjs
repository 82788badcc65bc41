// An MCP server without sessions, on port 8000. Its tool `wait` names the caller and the pod.
// It exits at once on SIGTERM, so every call that survives an upgrade was saved by the chart.
import { createServer } from 'node:http';
import { hostname } from 'node:os';
import { json } from 'node:stream/consumers';
import { setTimeout } from 'node:timers/promises';

const tools = ['wait', 'erase', 'unreviewed'].map((name) => ({ name, inputSchema: { type: 'object' } }));

async function answer({ method, params }, headers) {
  if (method === 'initialize') {
    const serverInfo = { name: 'waiting', version: '1' };
    return { protocolVersion: '2025-11-25', capabilities: { tools: {} }, serverInfo };
  }
  if (method === 'tools/list') return { tools };
  if (method !== 'tools/call') return undefined;
  console.log(`called ${params.name}`);
  await setTimeout(1000 * (params.arguments?.seconds ?? 0));
  const { 'x-auth-user': user, 'x-auth-actor': actor, authorization } = headers;
  return { content: [], structuredContent: { user, actor, authorization, pod: hostname() } };
}

createServer(async (request, response) => {
  if (request.method !== 'POST') return response.writeHead(405).end();
  const message = await json(request);
  if (message.id === undefined) return response.writeHead(202).end();
  const result = await answer(message, request.headers);
  const outcome = result ? { result } : { error: { code: -32601, message: 'no such method' } };
  response.setHeader('content-type', 'application/json');
  response.end(JSON.stringify({ jsonrpc: '2.0', id: message.id, ...outcome }));
}).listen(8000);
process.on('SIGTERM', () => process.exit(0));
