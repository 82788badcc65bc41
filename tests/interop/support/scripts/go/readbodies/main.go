// Readbodies prints what encoding/json makes of each body on stdin, which has one in base64 on each line.
package main

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"log"
	"os"
)

type reading struct {
	Method any      `json:"method"`
	Tool   any      `json:"tool"`
	Keys   []string `json:"keys"`
}

// A struct's fields take keys in any case, by Unicode's folding, and the last such key wins.
type message struct {
	Method any `json:"method"`
	Params struct {
		Name      any `json:"name"`
		Arguments struct {
			UserID      json.RawMessage `json:"userId"`
			From        json.RawMessage `json:"from"`
			Sender      json.RawMessage `json:"sender"`
			AuthorLogin json.RawMessage `json:"authorLogin"`
			Text        json.RawMessage `json:"text"`
			Agent       struct {
				AuthorLogin json.RawMessage `json:"authorLogin"`
			} `json:"agent"`
		} `json:"arguments"`
	} `json:"params"`
}

func main() {
	lines, output := bufio.NewScanner(os.Stdin), json.NewEncoder(os.Stdout)
	lines.Buffer(nil, 1<<24)
	for lines.Scan() {
		body, err := base64.StdEncoding.DecodeString(lines.Text())
		check(err)
		check(output.Encode(map[string]reading{"map": intoMap(body), "struct": intoStruct(body)}))
	}
	check(lines.Err())
}

func intoMap(body []byte) reading {
	var decoded map[string]any
	decode(body, &decoded)
	found := reading{Method: decoded["method"], Keys: []string{}}
	if found.Method != "tools/call" {
		return found
	}
	params, _ := decoded["params"].(map[string]any)
	arguments, _ := params["arguments"].(map[string]any)
	found.Tool = params["name"]
	for key := range arguments {
		found.Keys = append(found.Keys, key)
	}
	return found
}

// Its keys are the fields that got a value.
func intoStruct(body []byte) reading {
	var decoded message
	decode(body, &decoded)
	found := reading{Method: decoded.Method, Keys: []string{}}
	if found.Method != "tools/call" {
		return found
	}
	found.Tool = decoded.Params.Name
	arguments := decoded.Params.Arguments
	for key, value := range map[string]json.RawMessage{
		"userId":            arguments.UserID,
		"from":              arguments.From,
		"sender":            arguments.Sender,
		"authorLogin":       arguments.AuthorLogin,
		"text":              arguments.Text,
		"agent.authorLogin": arguments.Agent.AuthorLogin,
	} {
		if value != nil {
			found.Keys = append(found.Keys, key)
		}
	}
	return found
}

// A value of the wrong type is skipped and the other fields are filled, so a careless server goes on.
func decode(body []byte, into any) {
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber() // 1e999 is no float64.
	var wrongType *json.UnmarshalTypeError
	if err := decoder.Decode(into); err != nil && !errors.As(err, &wrongType) {
		log.Fatalf("%v: %q", err, body)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
