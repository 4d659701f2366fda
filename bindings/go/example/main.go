// Scores a row and an auction: go run ./example ../../models/ffm.fmrt
//
// With the URL of a `pyfmrt serve --state` as a second argument, it also reports an impression and its click.
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"time"

	"pyfmrt"
)

func must[T any](result T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return result
}

type event struct {
	Type    string         `json:"type"`
	ID      string         `json:"id"`
	Row     map[string]any `json:"row,omitempty"`
	Score   *float64       `json:"score,omitempty"`
	Version uint64         `json:"version,omitempty"`
}

// send posts events to the learner. A bidder sends them in batches, off the request path, and again after a 503.
func send(server string, events ...event) error {
	body, err := json.Marshal(map[string][]event{"events": events})
	if err != nil {
		return err
	}
	request, err := http.NewRequest(http.MethodPost, server+"/v1/events", bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	if token := os.Getenv("PYFMRT_TOKEN"); token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := (&http.Client{Timeout: 30 * time.Second}).Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", response.Status, answer)
	}
	return err
}

func main() {
	if len(os.Args) != 2 && len(os.Args) != 3 {
		log.Fatal("usage: example FILE_OR_FEED [SERVER_URL]")
	}
	model := must(pyfmrt.Open(os.Args[1]))
	defer model.Close()
	site, bid, ad := model.Field("site"), model.Field("bid"), model.Field("ad")

	context := []pyfmrt.Value{site.Text("site-0"), bid.Number(0.32)}
	version := must(model.Refresh())
	score := must(model.Score(append(context, ad.Text("ad-3"))))
	fmt.Println(score)

	ads := must(model.Prepare([][]pyfmrt.Value{{ad.Text("ad-3")}, {ad.Text("ad-6")}}))
	defer ads.Close()
	fmt.Println(must(ads.Score(context)))

	if len(os.Args) == 3 {
		row := map[string]any{"site": "site-0", "bid": 0.32, "ad": "ad-3"}
		impression := event{Type: "impression", ID: "go-1", Row: row, Score: &score, Version: version}
		if err := send(os.Args[2], impression, event{Type: "click", ID: "go-1"}); err != nil {
			log.Fatal(err)
		}
	}
}
