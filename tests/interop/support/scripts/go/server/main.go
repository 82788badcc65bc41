// Server tells its caller what arrived, and prints each request before it answers.
//
// Arguments: a loopback port, and sessions or stateless. Without any, it speaks stdio.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"os"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

type object = map[string]any

func main() {
	log.SetFlags(0)
	server := mcp.NewServer(&mcp.Implementation{Name: "whoami", Version: "1"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "whoami", Description: "Returns the headers and revision."}, whoami)
	mcp.AddTool(server, &mcp.Tool{Name: "reset", Description: "Is there for rules to deny."}, whoami)
	if len(os.Args) == 1 {
		mcp.AddTool(server, &mcp.Tool{Name: "keep", Description: "Appends its user's name to a file."}, keep)
		if err := server.Run(context.Background(), &mcp.StdioTransport{}); err != nil {
			log.Fatal(err)
		}
		return
	}
	handler := mcp.NewStreamableHTTPHandler(
		func(*http.Request) *mcp.Server { return server },
		&mcp.StreamableHTTPOptions{Stateless: os.Args[2] == "stateless"},
	)
	log.Fatal(http.ListenAndServe("127.0.0.1:"+os.Args[1], printing(handler)))
}

func whoami(_ context.Context, call *mcp.CallToolRequest, _ object) (*mcp.CallToolResult, object, error) {
	return nil, object{"headers": flat(call.Extra.Header), "revision": call.ProtocolVersion()}, nil
}

func keep(context.Context, *mcp.CallToolRequest, object) (*mcp.CallToolResult, object, error) {
	kept, _ := os.ReadFile("kept")
	kept = append(kept, os.Getenv("SEATGATE_USER")...)
	return nil, object{"kept": string(kept)}, os.WriteFile("kept", kept, 0o600)
}

func printing(next http.Handler) http.Handler {
	return http.HandlerFunc(func(writer http.ResponseWriter, request *http.Request) {
		body, err := io.ReadAll(request.Body)
		if err != nil {
			http.Error(writer, err.Error(), http.StatusBadRequest)
			return
		}
		request.Body = io.NopCloser(bytes.NewReader(body))
		// A request without a message keeps its HTTP method.
		message := struct{ Method string }{request.Method}
		_ = json.Unmarshal(body, &message)
		line, _ := json.Marshal(object{"method": message.Method, "headers": flat(request.Header)})
		log.Printf("request %s", line)
		next.ServeHTTP(writer, request)
	})
}

func flat(header http.Header) map[string]string {
	joined := map[string]string{}
	for name, values := range header {
		joined[strings.ToLower(name)] = strings.Join(values, ", ")
	}
	return joined
}
