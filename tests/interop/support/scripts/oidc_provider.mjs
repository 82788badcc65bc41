// Runs oidc-provider as oidc_provider.py describes. Its argument is a settings file.
import { generateKeyPairSync } from 'node:crypto';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:https';
import Provider from 'oidc-provider';

// Read on each use, so that a test can change how tokens are issued without a restart.
const settings = () => JSON.parse(readFileSync(process.argv[2], 'utf8'));
const { port, keys, clients, scopes, defaultResource, tls } = settings();

// Account ids differ from user names, so that a test can tell which claim the gateway used.
const userName = (accountId) => accountId?.replace(/^id-/, '');

function signingKey(kid) {
  const file = `${kid}.jwk`;
  if (!existsSync(file)) {
    const { privateKey } = generateKeyPairSync('rsa', { modulusLength: 2048 });
    writeFileSync(file, JSON.stringify({ ...privateKey.export({ format: 'jwk' }), kid }));
  }
  return JSON.parse(readFileSync(file, 'utf8'));
}

const provider = new Provider(tls ? `https://${tls.host}:${port}` : `http://127.0.0.1:${port}`, {
  clients,
  jwks: { keys: keys.map(signingKey) },
  scopes: ['openid', 'offline_access', ...scopes],
  claims: { openid: ['sub'], profile: ['preferred_username'] },
  findAccount: (_, accountId) => ({
    accountId,
    claims: () => ({ sub: accountId, preferred_username: userName(accountId) }),
  }),
  extraTokenClaims: (_, token) => ({ preferred_username: userName(token.accountId) }),
  issueRefreshToken: (_, client) => client.grantTypeAllowed('refresh_token'),
  features: {
    clientCredentials: { enabled: true },
    deviceFlow: { enabled: true },
    introspection: { enabled: true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      enabled: true,
      defaultResource: (_, __, granted) => granted ?? defaultResource ?? undefined,
      useGrantedResource: () => true,
      getResourceServerInfo(_, resource) {
        const { format = 'jwt', lifetime = 600 } = settings().resources[resource] ?? {};
        return { scope: scopes.join(' '), accessTokenFormat: format, accessTokenTTL: lifetime };
      },
    },
  },
});

provider.use(async (ctx, next) => {
  await next();
  const grant = ctx.oidc?.params?.grant_type ?? '';
  console.log(`request ${ctx.path} ${ctx.method} ${ctx.status} ${grant}`.trimEnd());
});
for (const event of ['server_error', 'authorization.error', 'grant.error', 'introspection.error']) {
  provider.on(event, (_, error) => console.log(event, error.error_description, error.error_detail));
}
if (tls) createServer(tls, provider.callback()).listen(port, tls.host);
provider.listen(port, '127.0.0.1');
