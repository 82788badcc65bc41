// An official TypeScript client that knows only a URL, and stays connected. Arguments: v1 or v2,
// the URL, a port to take orders on, and a port to be redirected to. In place of the last, the path
// of mcp-remote makes that the one who signs in. An order is a line with the name of a tool.
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import http from 'node:http';
import net from 'node:net';
import { createInterface } from 'node:readline';
import { StdioClientTransport } from '@modelcontextprotocol/sdk/client/stdio.js';

const [generation, url, port, way] = process.argv.slice(2);
const { Client, StreamableHTTPClientTransport, UnauthorizedError } =
  generation === 'v2'
    ? await import('@modelcontextprotocol/client')
    : {
        ...(await import('@modelcontextprotocol/sdk/client/index.js')),
        ...(await import('@modelcontextprotocol/sdk/client/streamableHttp.js')),
        ...(await import('@modelcontextprotocol/sdk/client/auth.js')),
      };

const redirectUrl = `http://127.0.0.1:${way}/callback`;
const saved = { state: randomUUID() };
const authProvider = {
  redirectUrl,
  clientMetadata: {
    client_name: 'TypeScript client',
    application_type: 'native',
    redirect_uris: [redirectUrl],
    grant_types: ['authorization_code', 'refresh_token'],
    response_types: ['code'],
    token_endpoint_auth_method: 'none',
  },
  state: () => saved.state,
  clientInformation: () => saved.client,
  saveClientInformation: (client) => void (saved.client = client),
  tokens: () => saved.tokens,
  saveTokens: (tokens) => void (saved.tokens = tokens),
  codeVerifier: () => saved.verifier,
  saveCodeVerifier: (verifier) => void (saved.verifier = verifier),
  discoveryState: () => saved.discovery,
  saveDiscoveryState: (discovery) => void (saved.discovery = discovery),
  invalidateCredentials: (what) =>
    (what === 'all' ? ['client', 'tokens'] : [what]).forEach((key) => delete saved[key]),
  redirectToAuthorization: (address) => console.log(`authorize ${address}`),
};

async function connect(transport) {
  const client = new Client(
    { name: 'seatgate-interop', version: '1' },
    { versionNegotiation: { mode: 'auto' } },
  );
  await client.connect(transport);
  return client;
}

async function signIn() {
  const newTransport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
  const redirected = once(http.createServer().listen(way, '127.0.0.1'), 'request');
  const transport = newTransport();
  try {
    await connect(transport);
    throw new Error('the server let a client in without a token');
  } catch (error) {
    if (!(error instanceof UnauthorizedError)) throw error;
  }
  const [request, response] = await redirected;
  response.setHeader('content-type', 'text/html').end('<link rel="icon" href="data:,">Signed in');
  const { searchParams } = new URL(request.url, redirectUrl);
  if (searchParams.get('state') !== saved.state) throw new Error('the state came back changed');
  await transport.finishAuth(generation === 'v2' ? searchParams : searchParams.get('code'));
  return connect(newTransport());
}

function relay() {
  const { execPath: command, env } = process;
  return connect(new StdioClientTransport({ command, args: [way, url], env }));
}

let connected;
async function call(name) {
  connected ??= /^\d+$/.test(way) ? signIn() : relay();
  return (await connected).callTool({ name, arguments: {} });
}

net
  .createServer((socket) => {
    const lines = createInterface(socket).on('error', () => {});
    lines.once('line', async (tool) => {
      const answer = await call(tool).catch((error) => ({ exception: String(error) }));
      socket.on('error', () => {}).end(`${JSON.stringify(answer)}\n`);
    });
  })
  .listen(port, '127.0.0.1');
