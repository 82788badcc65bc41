// Sends a seeded mix of good and bad requests, as load.py describes. Its argument is a plan.
import { createPrivateKey, sign } from 'node:crypto';
import { readFileSync, renameSync, writeFileSync } from 'node:fs';
import http from 'node:http';
import http2 from 'node:http2';

const plan = JSON.parse(readFileSync(process.argv[2], 'utf8'));
const deadline = Date.now() + plan.seconds * 1000;
const url = new URL(plan.url);

let state = plan.seed;
function below(bound) {
  state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
  return Math.floor((state / 2 ** 32) * bound);
}
const pick = (items) => items[below(items.length)];

const key = createPrivateKey({ key: plan.key, format: 'jwk' });
function jwt(claims) {
  const parts = [{ alg: 'RS256', kid: plan.key.kid }, claims];
  const text = parts.map((part) => Buffer.from(JSON.stringify(part)).toString('base64url')).join('.');
  return `${text}.${sign('sha256', Buffer.from(text), key).toString('base64url')}`;
}
for (const caller of plan.callers.jwt) caller.token = jwt(caller.claims);
const otherSignature = jwt({}).split('.')[2];
const sources = Object.keys(plan.callers);

const call = (id, tool, args = '{"text":"hello"}') =>
  `{"jsonrpc":"2.0","id":${id},"method":"tools/call","params":{"name":"${tool}","arguments":${args}}}`;
const bearer = (token) => ({ authorization: `Bearer ${token}` });
const forged = Object.fromEntries(
  ['x-auth-user', 'x_auth_user', 'x-auth-groups', 'remote-user', 'x-forwarded-for'].map((name) => [name, 'forged']),
);
const session = (caller) => (caller.session ? { 'mcp-session-id': caller.session } : {});

// Each makes a body and the headers that differ from an honest request's.
const CASES = {
  plain: (id) => [call(id, 'echo')],
  stream: (id) => [call(id, 'stream')],
  metered: (id) => [call(id, 'metered')],
  conditional: (id) => [call(id, 'conditional')],
  'own-session': (id, caller) => [call(id, 'echo'), session(caller)],
  'forged-stamp': (id) => [call(id, 'echo'), forged],
  abandoned: (id) => [call(id, 'hang')],
  spoof: (id) => [call(id, 'echo', '{"user\\u0049d":"forged"}')],
  denied: (id) => [call(id, 'drop')],
  twin: (id) => [call(id, 'echo', '{"a":1,"a":2}')],
  batch: (id) => [`[${call(id, 'echo')}]`],
  'stolen-session': (id, caller) => {
    const owner = pick(plan.callers[pick(sources)]);
    const stolen = owner.stamp !== caller.stamp && owner.session;
    return [call(id, 'echo'), { 'mcp-session-id': stolen || 'guessed' }];
  },
  'no-token': (id) => [call(id, 'echo'), { authorization: 'Basic none' }],
  'revoked-seat': (id) => [call(id, 'echo'), bearer(plan.revoked)],
  'bad-signature': (id) => {
    const [head, claims] = pick(plan.callers.jwt).token.split('.');
    return [call(id, 'echo'), bearer([head, claims, otherSignature].join('.'))];
  },
};
const mix = Object.entries(plan.weights).flatMap(([name, weight]) => Array(weight).fill(name));

function gather(stream, headers, status, leave, done) {
  const reason = headers['x-seatgate-reason'];
  let body = '';
  stream.on('data', (chunk) => (leave && !reason ? stream.destroy() : (body += chunk)));
  stream.on('close', () => {
    const whole = stream.complete ?? !stream.rstCode;
    if (!reason && leave) return done({ reason: 'left' });
    done(reason || whole ? { reason, status, body, session: headers['mcp-session-id'] } : { reason: 'broken' });
  });
  stream.on('error', () => {});
}

// One connection, which carries one caller after another.
function overHttp1() {
  const agent = new http.Agent({ keepAlive: true, maxSockets: 1 });
  const target = { host: url.hostname, port: url.port, path: url.pathname, method: 'POST', agent };
  return (body, headers, leave) =>
    new Promise((done) => {
      if (below(200) === 0) headers.connection = 'close';
      const request = http.request({ ...target, headers }, (response) => {
        request.removeAllListeners('error').on('error', () => {});
        gather(response, response.headers, response.statusCode, leave, done);
      });
      request.on('error', () => done({ reason: 'disconnected' })).end(body);
    });
}

// One connection for all workers, which carries many callers at once.
let shared;
let uses = 0;
function overHttp2(body, headers, leave) {
  if (!shared || shared.closed || shared.destroyed || ++uses % 1000 === 0) {
    const old = shared;
    setTimeout(() => old?.close(), 1000);
    shared = http2.connect(url.origin).on('error', () => {});
  }
  return new Promise((done) => {
    const stream = shared.request({ ':method': 'POST', ':path': url.pathname, ...headers });
    const lost = () => done({ reason: 'disconnected' });
    stream.on('error', () => {}).on('close', lost);
    stream.on('response', (head) => gather(stream.off('close', lost), head, head[':status'], leave, done));
    stream.end(body);
  });
}

// For each request, by its serial number, the index of its `source case outcome` in `tally`.
const ledger = new Uint16Array(plan.most);
const tally = new Map();
let [sent, stopping] = [0, false];
process.on('SIGTERM', () => (stopping = true));

async function work(send) {
  while (!stopping && sent < plan.most && Date.now() < deadline) {
    const [id, source, name] = [sent++, pick(sources), pick(mix)];
    const caller = pick(plan.callers[source]);
    const [body, extra] = CASES[name](id, caller);
    const honest = { 'content-type': 'application/json', 'x-serial': id, 'x-sender': caller.stamp };
    const reply = await send(body, { ...honest, ...bearer(caller.token), ...extra }, name === 'abandoned');
    const isOurs = reply.status === 200 && reply.body.includes(`"id":${id},"result":{"stamp":"${caller.stamp}"}}`);
    const outcome = reply.reason ?? (isOurs ? 'served' : 'wrong-reply');
    if (outcome === 'wrong-reply') console.log(id, caller.stamp, reply);
    if (isOurs) caller.session = reply.session;
    if (outcome === 'stale-generation' && caller.file) caller.token = readFileSync(caller.file, 'utf8').trim();

    const label = `${source} ${name} ${outcome}`;
    if (!tally.has(label)) tally.set(label, { index: tally.size, count: 0 });
    tally.get(label).count++;
    ledger[id] = tally.get(label).index;
  }
}

function report() {
  writeFileSync('tally.new', JSON.stringify([...tally].map(([label, { count }]) => [label, count])));
  renameSync('tally.new', 'tally');
}

setInterval(report, 100);
await Promise.all(Array.from({ length: plan.workers }, (_, n) => work(n % 4 ? overHttp1() : overHttp2)));
report();
writeFileSync('ledger', ledger.subarray(0, sent));
process.exit(0);
