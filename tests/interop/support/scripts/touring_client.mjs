// Tours server-everything with an official TypeScript client, presenting TOKEN. Arguments: v1 or
// v2, the version negotiation mode of v2, the calls as JSON, and the URLs. Each URL gets a report.
const [generation, mode, calls, ...urls] = process.argv.slice(2);
const isV2 = generation === 'v2';

const sdk = isV2
  ? await import('@modelcontextprotocol/client')
  : {
      ...(await import('@modelcontextprotocol/sdk/client/index.js')),
      ...(await import('@modelcontextprotocol/sdk/client/streamableHttp.js')),
      ...(await import('@modelcontextprotocol/sdk/types.js')),
    };

for (const url of urls) console.log(`report ${JSON.stringify(await tour(url))}`);

async function tour(url) {
  const client = new sdk.Client(
    { name: 'seatgate-interop', version: '1' },
    { capabilities: { sampling: {}, elicitation: { form: {} } }, versionNegotiation: { mode } },
  );
  let seen;
  client.setRequestHandler(
    isV2 ? 'sampling/createMessage' : sdk.CreateMessageRequestSchema,
    ({ params }) => {
      seen.asked.push(params.messages);
      return { role: 'assistant', model: 'stand-in', content: { type: 'text', text: 'Hello ✓' } };
    },
  );
  client.setRequestHandler(isV2 ? 'elicitation/create' : sdk.ElicitRequestSchema, ({ params }) => {
    seen.asked.push(params.requestedSchema);
    return { action: 'accept', content: { name: 'Ada' } };
  });
  const transport = new sdk.StreamableHTTPClientTransport(new URL(url), {
    requestInit: { headers: { Authorization: `Bearer ${process.env.TOKEN}` } },
  });
  await client.connect(transport);

  const report = {
    revision: transport.protocolVersion,
    tools: (await client.listTools()).tools,
    prompt: await client.getPrompt({ name: 'args-prompt', arguments: { city: 'Oslo' } }),
    resource: await client.readResource({ uri: 'demo://resource/static/document/features.md' }),
    calls: {},
  };
  for (const [name, input] of Object.entries(JSON.parse(calls))) {
    seen = report.calls[name] = { progress: [], asked: [] };
    // The v2 client also tells this callback of its own rounds of input, which have no total.
    const onprogress = ({ progress, total }) => total && seen.progress.push([progress, total]);
    const options = isV2 ? [{ onprogress }] : [undefined, { onprogress }];
    seen.result = await client.callTool({ name, arguments: input }, ...options);
  }
  await transport.terminateSession();
  await client.close();
  return report;
}
