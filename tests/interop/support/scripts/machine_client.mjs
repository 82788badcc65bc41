// Calls `whoami` with an official TypeScript client, which gets its token without a browser.
// Arguments: v1 or v2; secret, key or identity-assertion; the server's URL; the gateway's and the
// provider's issuer; and the client's id. CLIENT_SECRET, CLIENT_KEY and ID_TOKEN hold its credentials.
const [generation, flow, url, expectedIssuer, provider, clientId] = process.argv.slice(2);
const { CLIENT_SECRET: clientSecret, CLIENT_KEY: privateKey, ID_TOKEN: idToken } = process.env;

const sdk =
  generation === 'v2'
    ? await import('@modelcontextprotocol/client')
    : {
        ...(await import('@modelcontextprotocol/sdk/client/index.js')),
        ...(await import('@modelcontextprotocol/sdk/client/streamableHttp.js')),
        ...(await import('@modelcontextprotocol/sdk/client/auth-extensions.js')),
      };

async function assertion({ authorizationServerUrl, resourceUrl, scope, fetchFn }) {
  const grant = await sdk.discoverAndRequestJwtAuthGrant({
    idpUrl: provider,
    audience: authorizationServerUrl,
    resource: resourceUrl,
    idToken,
    clientId,
    scope,
    fetchFn,
  });
  return grant.jwtAuthGrant;
}

const providers = {
  secret: () => new sdk.ClientCredentialsProvider({ clientId, clientSecret, expectedIssuer }),
  key: () => new sdk.PrivateKeyJwtProvider({ clientId, privateKey, algorithm: 'ES256', expectedIssuer }),
  'identity-assertion': () => new sdk.CrossAppAccessProvider({ assertion, clientId, clientSecret, expectedIssuer }),
};

const client = new sdk.Client({ name: 'seatgate-interop', version: '1' });
await client.connect(new sdk.StreamableHTTPClientTransport(new URL(url), { authProvider: providers[flow]() }));
const result = await client.callTool({ name: 'whoami', arguments: {} });
await client.close();
console.log(JSON.stringify(result));
