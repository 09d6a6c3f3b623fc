// Settle posts each JSON request on standard input, and prints what to do about it. It follows the event
// feed meanwhile, since a reorg can change an outcome that was already reported.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
)

func chooseAction(settlement Settlement, err error) string {
	if refusalStatus(err) != 0 {
		return "keep refused " + err.Error()
	}
	if err != nil {
		return "keep unknown"
	}
	switch settlement.State {
	case "success":
		return "finalize " + settlement.TxHash
	case "reverted", "dropped", "rejected":
		return "release " + settlement.State
	case "released":
		return "abandon released" // There is no proof, so it must not be sent again.
	default:
		return "keep timeout"
	}
}

func followCorrections(ctx context.Context, client *Client) error {
	// An engine stores event.Position with each event's effect, and passes it here after a restart.
	return client.Follow(ctx, "", func(event Settlement) {
		if event.Type == "corrected" {
			fmt.Println(event.ID, "corrected", chooseAction(event, nil))
		}
	}, func() { fmt.Println("gap: look up every open request") })
}

func settleRequest(ctx context.Context, client *Client, request json.RawMessage) error {
	var fields struct {
		ID        string `json:"id"`
		Actions   any    `json:"actions"`
		OrderData any    `json:"order_data"`
	}
	if err := json.Unmarshal(request, &fields); err != nil {
		return err
	}
	path := "/v1/calls"
	if fields.OrderData != nil {
		path = "/execute"
	} else if fields.Actions != nil {
		path = "/v1/actions"
	}
	fmt.Println(fields.ID, chooseAction(client.Execute(ctx, path, request)))
	return nil
}

func main() {
	ctx, client := context.Background(), &Client{URL: os.Getenv("EXECUTOR_URL"), Token: os.Getenv("API_TOKEN")}
	if client.URL == "" {
		client.URL = "http://127.0.0.1:8081"
	}
	go func() { log.Fatal(followCorrections(ctx, client)) }()
	for input := json.NewDecoder(os.Stdin); ; {
		var request json.RawMessage
		err := input.Decode(&request)
		if err == nil {
			err = settleRequest(ctx, client, request)
		}
		if err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
	}
}
