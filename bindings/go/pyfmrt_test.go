package pyfmrt

import (
	"encoding/json"
	"errors"
	"math"
	"os"
	"strings"
	"sync"
	"testing"
)

const models = "../../models/"

func must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}

func expect(t *testing.T, got, want float64) {
	t.Helper()
	if !(math.Abs(got-want) <= 1e-6) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func valuesOf(field Field, value any) (values []Value) {
	switch value := value.(type) {
	case string:
		values = append(values, field.Text(value))
	case float64:
		values = append(values, field.Number(value))
	case []any:
		for _, item := range value {
			values = append(values, valuesOf(field, item)...)
		}
	case map[string]any:
		for token, weight := range value {
			values = append(values, field.Text(token).Weighted(float32(weight.(float64))))
		}
	}
	return values
}

func TestRowsAndAuctionsMatchTheTestVectors(t *testing.T) {
	var files []struct {
		Model   string
		Vectors []struct {
			Row   map[string]any
			Score float64
		}
	}
	if err := json.Unmarshal(must(os.ReadFile(models+"vectors.json")), &files); err != nil || len(files) == 0 {
		t.Fatal("no vectors: ", err)
	}
	for _, file := range files {
		model := must(Open(models + file.Model))
		for _, vector := range file.Vectors {
			var context, candidate []Value
			for name, value := range vector.Row {
				if name < "d" {
					candidate = append(candidate, valuesOf(model.Field(name), value)...)
				} else {
					context = append(context, valuesOf(model.Field(name), value)...)
				}
			}
			expect(t, must(model.Score(append(context, candidate...))), vector.Score)
			ads := must(model.Prepare([][]Value{nil, candidate}))
			expect(t, must(ads.Score(context))[1], vector.Score)
			expect(t, must(ads.ScoreSelected(context, []int{1}))[0], vector.Score)
			expect(t, float64(len(must(ads.ScoreSelected(context, nil)))), 0)
			ads.Close()
		}
		model.Close()
	}
}

func TestNumberedRows(t *testing.T) {
	model := must(Open(models + "deepfm-private.fmrt"))
	defer model.Close()
	first, second := Numbered(0, 1, 0.5), Numbered(0, math.MaxUint64, 2)
	field := model.Field("item")
	score := must(model.Score([]Value{field.Text("1").Weighted(0.5), field.Text("18446744073709551615").Weighted(2)}))
	expect(t, must(model.Score([]Value{first, second})), score)
	ads := must(model.Prepare([][]Value{{second}}))
	defer ads.Close()
	expect(t, must(ads.Score([]Value{first}))[0], score)
	if score == must(model.Score([]Value{second})) {
		t.Error("the model does not know the first id")
	}
	if _, err := model.Score([]Value{Numbered(-2, 1, 1)}); !errors.Is(err, ErrBadArgument) {
		t.Errorf("a negative field number gave %v", err)
	}
}

func TestErrorsHaveAKindAndACause(t *testing.T) {
	refused := func(err, kind error, cause string) {
		t.Helper()
		if !errors.Is(err, kind) || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %v with %q", err, kind, cause)
		}
	}
	_, err := Open(models + "absent.fmrt")
	refused(err, ErrCannotRead, "absent.fmrt")
	_, err = Open(models + "vectors.json")
	refused(err, ErrBadFile, "not a pyfmrt model")
	model := must(Open(models + "ffm.fmrt"))
	_, err = model.Score([]Value{model.Field("bid").Text("cheap")})
	refused(err, ErrBadValue, `"cheap" is not a number`)
	ads := must(model.Prepare([][]Value{nil}))
	defer ads.Close()
	_, err = ads.ScoreSelected(nil, []int{-1})
	refused(err, ErrBadArgument, "there are 1 candidates")
	model.Close()
	_, err = ads.Score(nil)
	refused(err, ErrBadArgument, "needs a model")
}

func TestGoroutinesScoreThroughARefreshAndAClose(t *testing.T) {
	feed := t.TempDir()
	publish := func(name string) {
		if err := os.WriteFile(feed+name, must(os.ReadFile(models+"stored/feed"+name)), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	publish("/snapshot-000000000001.fmrt")
	model := must(Open(feed))
	row := []Value{model.Field("device").Text("device-0")}
	before := must(model.Score(row))
	var group sync.WaitGroup
	for i := 0; i < 4; i++ {
		group.Add(1)
		go func() {
			defer group.Done()
			var err error
			for err == nil {
				_, err = model.Score(row)
			}
			if !errors.Is(err, ErrBadArgument) {
				t.Error(err)
			}
		}()
	}
	publish("/delta-000000000002.delta")
	if version := must(model.Refresh()); version != 2 || must(model.Score(row)) == before {
		t.Errorf("version %d serves, or its score is the old one", version)
	}
	model.Close()
	group.Wait()
}
