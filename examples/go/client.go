package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	positionHeader  = "Surefill-Position"
	executeWait     = 60 * time.Second
	responseTimeout = 10 * time.Second // Added to the wait, so that the client always outlasts it.
	feedReadTimeout = 15 * time.Second // The feed has a heartbeat every 5 s.
)

// Together these outlast a restart of the executor.
var retryDelays = []time.Duration{
	100 * time.Millisecond, 500 * time.Millisecond, time.Second, 2 * time.Second, 4 * time.Second,
}

// Settlement holds the fields of a reply or an event that a caller acts on.
type Settlement struct {
	ID       string `json:"id"`
	State    string `json:"state"`
	TxHash   string `json:"tx_hash"`
	Position string `json:"position"`
	Type     string `json:"type"` // Events only.
}

// Refusal says that this request did nothing. After any other error, the request may have taken effect.
type Refusal struct {
	Status int    `json:"-"`
	Reason string `json:"error"`
}

func (r *Refusal) Error() string { return r.Reason }

// Client calls one executor, and is safe for concurrent use.
type Client struct {
	URL, Token string

	mu       sync.Mutex
	position string // The newest that a reply has carried.
}

// Execute posts a request that has an id, and retries it while there is no response.
func (c *Client) Execute(ctx context.Context, path string, request []byte) (Settlement, error) {
	settlement, err := c.postWithPosition(ctx, path, request)
	if err == nil || refusalStatus(err) != 0 {
		return settlement, err
	}
	for _, delay := range retryDelays {
		if !sleep(ctx, delay) {
			break
		}
		settlement, err = c.postWithPosition(ctx, path, request)
		if refusalStatus(err) != 0 {
			// The earlier attempt may have taken effect, so this is not reported as a Refusal.
			return settlement, fmt.Errorf("no response, and then: %v", err)
		}
		if err == nil {
			break
		}
	}
	return settlement, err
}

// A journal that was restored or replaced rejects the position. Retrying without it is safe, since the
// executor reads from the chain what its journal has lost.
func (c *Client) postWithPosition(ctx context.Context, path string, request []byte) (Settlement, error) {
	c.mu.Lock()
	tracked := c.position
	c.mu.Unlock()
	settlement, err := c.postOnce(ctx, path, request, tracked)
	if refusalStatus(err) == http.StatusPreconditionFailed {
		log.Printf("the executor's journal changed: %v", err)
		c.mu.Lock()
		if c.position == tracked {
			c.position = ""
		}
		c.mu.Unlock()
		return c.postOnce(ctx, path, request, "")
	}
	return settlement, err
}

func (c *Client) postOnce(ctx context.Context, path string, request []byte, position string) (Settlement, error) {
	ctx, cancel := context.WithTimeout(ctx, executeWait+responseTimeout)
	defer cancel()
	path = fmt.Sprintf("%s?wait_ms=%d", path, executeWait.Milliseconds())
	body, err := c.sendRequest(ctx, http.MethodPost, path, request, position)
	if err != nil {
		return Settlement{}, err
	}
	defer body.Close()
	var settlement Settlement
	if json.NewDecoder(body).Decode(&settlement) != nil || settlement.State == "" {
		return Settlement{}, errors.New("the reply is not the executor's")
	}
	c.trackPosition(settlement.Position)
	return settlement, nil
}

// trackPosition ignores a position from another journal, so that the next request detects the change.
func (c *Client) trackPosition(position string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	journal, seq := parsePosition(position)
	trackedJournal, trackedSeq := parsePosition(c.position)
	if journal != "" && (trackedJournal == "" || journal == trackedJournal && seq > trackedSeq) {
		c.position = position
	}
}

// Follow calls onEvent for each event after position, or for all retained events if position is empty.
// It reconnects by itself, until ctx ends or the executor refuses it.
//
// onGap is called when the feed restarts at the oldest retained event, because the journal was restored or
// replaced, or events were pruned. Look up every open request with POST /v1/lookup.
func (c *Client) Follow(ctx context.Context, position string, onEvent func(Settlement), onGap func()) error {
	for {
		err := c.readFeed(ctx, position, func(event Settlement) {
			position = event.Position
			onEvent(event)
		})
		status := refusalStatus(err)
		if position != "" && (status == http.StatusPreconditionFailed || status == http.StatusGone) {
			position = ""
			onGap()
		} else if status != 0 {
			return err
		}
		if !sleep(ctx, 500*time.Millisecond) {
			return ctx.Err()
		}
	}
}

func (c *Client) readFeed(ctx context.Context, position string, onEvent func(Settlement)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	readTimer := time.AfterFunc(feedReadTimeout, cancel)
	defer readTimer.Stop()
	path := "/v1/events"
	if journal, seq := parsePosition(position); journal != "" {
		path += fmt.Sprintf("?after=%d", seq)
	}
	body, err := c.sendRequest(ctx, http.MethodGet, path, nil, position)
	if err != nil {
		return err
	}
	defer body.Close()
	for lines := bufio.NewReader(body); ; readTimer.Reset(feedReadTimeout) {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return err
		}
		if data, isEvent := bytes.CutPrefix(line, []byte("data:")); isEvent {
			var event Settlement
			if err := json.Unmarshal(data, &event); err != nil {
				return err
			}
			onEvent(event)
		}
	}
}

// sendRequest returns the body of a 200. Only a 4xx in the executor's own format is a Refusal, since
// anything else may come from a gateway.
func (c *Client) sendRequest(ctx context.Context, method, path string, body []byte, position string) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, strings.TrimRight(c.URL, "/")+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	if c.Token != "" {
		request.Header.Set("Authorization", "Bearer "+c.Token)
	}
	if position != "" {
		request.Header.Set(positionHeader, position)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	status := response.StatusCode
	if status == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	refusal := &Refusal{Status: status}
	isClientError := status/100 == 4 && status != http.StatusRequestTimeout && status != http.StatusTooManyRequests
	if isClientError && json.NewDecoder(response.Body).Decode(refusal) == nil && refusal.Reason != "" {
		return nil, refusal
	}
	return nil, fmt.Errorf("HTTP %d", status)
}

// refusalStatus is 0 unless err is a Refusal.
func refusalStatus(err error) int {
	var refusal *Refusal
	if errors.As(err, &refusal) {
		return refusal.Status
	}
	return 0
}

// A position is journal.seq.time. The journal is empty if it cannot be read.
func parsePosition(position string) (journal string, seq uint64) {
	if parts := strings.Split(position, "."); len(parts) == 3 {
		if seq, err := strconv.ParseUint(parts[1], 10, 64); err == nil {
			return parts[0], seq
		}
	}
	return "", 0
}

// sleep returns false if ctx ended first.
func sleep(ctx context.Context, delay time.Duration) bool {
	select {
	case <-time.After(delay):
		return true
	case <-ctx.Done():
		return false
	}
}
