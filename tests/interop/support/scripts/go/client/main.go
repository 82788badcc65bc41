// Client calls one tool with the official Go client, presenting TOKEN.
//
// Arguments: legacy or auto, the server's URL, the tool and its arguments as JSON.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"os"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

type bearer string

func (token bearer) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Header.Set("Authorization", "Bearer "+string(token))
	return http.DefaultTransport.RoundTrip(request)
}

func main() {
	if err := run(context.Background(), os.Args[1], os.Args[2], os.Args[3], os.Args[4]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, mode, url, tool, arguments string) error {
	var options mcp.ClientSessionOptions
	if mode == "legacy" {
		options.ProtocolVersion = "2025-11-25"
	}
	transport := &mcp.StreamableClientTransport{
		Endpoint:   url,
		HTTPClient: &http.Client{Transport: bearer(os.Getenv("TOKEN"))},
	}
	client := mcp.NewClient(&mcp.Implementation{Name: "seatgate-interop", Version: "1"}, nil)
	session, err := client.Connect(ctx, transport, &options)
	if err != nil {
		return err
	}

	tools := []string{}
	for each, err := range session.Tools(ctx, nil) {
		if err != nil {
			return err
		}
		tools = append(tools, each.Name)
	}
	result, err := session.CallTool(ctx, &mcp.CallToolParams{Name: tool, Arguments: json.RawMessage(arguments)})
	if err != nil {
		return err
	}
	report, err := json.Marshal(map[string]any{"tools": tools, "result": result})
	if err != nil {
		return err
	}
	fmt.Printf("report %s\n", report)
	return session.Close()
}
