// Machine calls `whoami` with the official Go client, which gets its token without a browser.
//
// Arguments: secret or identity-assertion, the server's URL, the gateway's and the provider's
// issuer, and the client's id. CLIENT_SECRET and ID_TOKEN hold its credentials.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/auth/extauth"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/modelcontextprotocol/go-sdk/oauthex"
	"golang.org/x/oauth2"
)

func main() {
	if err := run(context.Background(), os.Args[1], os.Args[2], os.Args[3], os.Args[4], os.Args[5]); err != nil {
		log.Fatal(err)
	}
}

func handler(flow, url, issuer, provider, id string) (auth.OAuthHandler, error) {
	credentials := &oauthex.ClientCredentials{
		ClientID:         id,
		ClientSecretAuth: &oauthex.ClientSecretAuth{ClientSecret: os.Getenv("CLIENT_SECRET")},
	}
	if flow == "secret" {
		return extauth.NewClientCredentialsHandler(&extauth.ClientCredentialsHandlerConfig{Credentials: credentials})
	}
	return extauth.NewEnterpriseHandler(&extauth.EnterpriseHandlerConfig{
		IdPIssuerURL:     provider,
		IdPCredentials:   &oauthex.ClientCredentials{ClientID: id},
		MCPAuthServerURL: issuer,
		MCPResourceURI:   url,
		MCPCredentials:   credentials,
		IDTokenFetcher: func(context.Context) (*oauth2.Token, error) {
			return new(oauth2.Token).WithExtra(map[string]any{"id_token": os.Getenv("ID_TOKEN")}), nil
		},
	})
}

func run(ctx context.Context, flow, url, issuer, provider, id string) error {
	oauth, err := handler(flow, url, issuer, provider, id)
	if err != nil {
		return err
	}
	client := mcp.NewClient(&mcp.Implementation{Name: "seatgate-interop", Version: "1"}, nil)
	session, err := client.Connect(ctx, &mcp.StreamableClientTransport{Endpoint: url, OAuthHandler: oauth}, nil)
	if err != nil {
		return err
	}
	result, err := session.CallTool(ctx, &mcp.CallToolParams{Name: "whoami", Arguments: map[string]any{}})
	if err != nil {
		return err
	}
	report, err := json.Marshal(result)
	if err != nil {
		return err
	}
	fmt.Println(string(report))
	return session.Close()
}
